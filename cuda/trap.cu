// A kernel that traps. It is a module of its own, because unloading it is how the CPU waits for the
// whole GPU.
extern "C" __global__ void ebuf_trap() { __trap(); }
