task: tags
augment:
  model: small
  base_url: http://127.0.0.1:36757/v1
  tags:
  - Nelima
  per_tag: 3
