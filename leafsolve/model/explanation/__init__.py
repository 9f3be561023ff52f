"""Explanations of predictions: Shapley values of columns, and saliency maps of images."""
