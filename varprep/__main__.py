from varprep.cli.main import main

main()
