from nnft.cli import main

main()
