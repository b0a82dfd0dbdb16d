"""The backends that choose among a server's attention back ends, and tune its Triton one."""
