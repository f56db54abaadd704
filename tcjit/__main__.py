from tcjit.cli.main import main

main()
