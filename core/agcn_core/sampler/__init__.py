"""The sampler that training, `agcn score` and the service all use to turn records into network inputs."""
