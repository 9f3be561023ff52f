"""Imports Caffe's solvers, nets and weights as configs and models."""
