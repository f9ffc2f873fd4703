"""Copies of a matrix with unusual strides or alignment."""


def column_major(tensor):
    return tensor.new_empty(tensor.size(1), len(tensor) + 3)[:, : len(tensor)].t().copy_(tensor)


def slice_of_wider(tensor):
    return tensor.new_empty(len(tensor), tensor.size(1) + 32)[:, 16:-16].copy_(tensor)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
