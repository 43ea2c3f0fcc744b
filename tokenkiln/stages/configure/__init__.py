"""The `configure` stage: params.yaml and conf/ in, one plan for each stage out."""
