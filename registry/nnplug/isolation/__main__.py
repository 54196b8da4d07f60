"""`python -m nnplug.isolation`: a worker that serves its host over the standard streams."""

from nnplug.isolation.serving import main

main()
