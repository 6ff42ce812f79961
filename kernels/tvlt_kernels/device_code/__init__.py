"""The kernels, their launchers and their registration with torch.library; one module an op."""
