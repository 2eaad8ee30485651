"""Comet, W&B and MLflow. For each, a sink checks the arguments, and a client calls the SDK."""
