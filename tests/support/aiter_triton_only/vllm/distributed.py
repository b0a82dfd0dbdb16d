def get_tensor_model_parallel_world_size():
    raise AssertionError("outside a server, there is no group of ranks")
