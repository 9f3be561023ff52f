# A small GPT, by characters. Name your text: --set data.train=input.txt
data: {train: input.txt, task: language, length: 64, batch_size: 12}
net:
  - {type: Embedding, num_embeddings: 128, num_output: 128}  # at least the text's different characters, and one
  - {type: Transformer, num_heads: 4, repeat: 4, causal: true, rotary: true}
  - {type: LayerNorm, over: channels}
  - {type: Linear, num_output: 128, flatten: false}
  - {type: SoftmaxCrossEntropy}
solver: {type: AdamW, base_lr: 3e-3, beta2: 0.99, weight_decay: 0.1, lr_policy: {type: cosine, warmup: 50}}
train: {max_iter: 1000}
