"""The three ways to launch kernels. `workloads` has what they share.

- `queued`: one command for each kernel, on any device.
- `cpu_table`, `calling_thread`: many layers in one launch, on PoCL.
- `gpu_chains`, `chain`, `phases`: many brief layers in one launch, on NVIDIA's devices.
"""
