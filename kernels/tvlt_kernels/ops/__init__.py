"""Each op's public function, argument checks, PyTorch reference and example inputs."""
