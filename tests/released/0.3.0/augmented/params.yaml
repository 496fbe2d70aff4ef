task: tags
augment:
  model: small
  base_url: http://127.0.0.1:45969/v1
  tags:
  - Nelima
  per_tag: 3
