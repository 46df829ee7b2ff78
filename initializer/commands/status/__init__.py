"""The command `status`. `fleet` reads the cluster, `pods` judges one pod, and `results` parses messages."""
