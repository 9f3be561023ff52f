from leafsolve.cli.main import main

main()
