"""Any network at and near infinite width, from a sampled population of its channels.

Width enters a network only through averages over channels: the Gram matrix that weights read, a
norm's moments, attention's logits. Given the earlier averages, channels are independent. So a fixed
number of them, whatever the true widths, gives every average at infinite width, and the response
to their weights in those averages gives the corrections in 1/width.
"""
