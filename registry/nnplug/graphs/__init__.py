"""What readers and passes share to build graphs: the composer, folding, and the stored form."""
