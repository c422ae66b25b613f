"""`nnft field`."""

import typer

field = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Field theories.")
