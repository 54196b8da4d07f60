import torch

import nnplug.pytorch

module = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()).eval()
compiled = torch.compile(module, backend="nnplug", options={"backends": ["OpenCL"]})

x = torch.randn(2, 8)
with torch.no_grad():
    torch.testing.assert_close(compiled(x), module(x))
    [network] = nnplug.pytorch.record_networks(compiled, x)
assert network.plan.backends == ["OpenCL"]
