"""The published results of the two papers, each as one command."""
