"""R-GAT: classify the papers of the IGBH graph from their sampled neighbours."""
