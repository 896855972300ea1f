from marey.cli import main

main()
