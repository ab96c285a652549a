// A module of its own, because unloading it is how the host waits for the whole GPU.
extern "C" __global__ void ebuf_trap() { __trap(); }
