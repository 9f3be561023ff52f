"""Finds, decodes and resizes images and segmentation masks."""
