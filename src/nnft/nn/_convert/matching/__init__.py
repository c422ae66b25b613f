"""From operations to layers: each file knows one family of steps."""
