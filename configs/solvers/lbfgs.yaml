# For small nets on large batches: best with the whole data set in each update.
type: LBFGS
history_size: 10
weight_decay: 1e-4
iter_size: 16
