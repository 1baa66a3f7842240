"""Answers, labels and predictions."""
