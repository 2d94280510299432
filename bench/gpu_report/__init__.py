"""`make gpu-report`: tests, timings and training runs on one GPU, offline and within a time limit."""
