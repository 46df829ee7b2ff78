"""What the tests, the demo and the benchmark share: real servers, proxies and the command itself."""
