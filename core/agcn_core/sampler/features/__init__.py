"""The declaration of the network's input columns, and the kernels that compute them."""
