# An LSTM that reads a table's column `text` both ways. Name your table: --set data.train=reviews.csv
data: {train: reviews.csv, target: label, text: text, vocabulary: 8000, batch_size: 32}
net:
  - {type: Embedding, num_embeddings: 8000, num_output: 64, params: {weight: {init: {type: gaussian, std: 0.1}}}}
  - {type: LSTM, num_output: 64, bidirectional: true}
  - {type: Pooling, pool: max, global_pooling: true}
  - {type: Dropout}
  - {type: Linear, num_output: 2}
  - {type: SoftmaxCrossEntropy}
solver: {type: AdamW, base_lr: 3e-3, lr_policy: cosine}
train: {epochs: 4}
