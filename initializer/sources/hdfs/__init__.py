"""HDFS, over WebHDFS."""
