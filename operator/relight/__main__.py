from relight.cli.main import main

main()
