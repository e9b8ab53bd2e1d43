from jaxgd.cli.app import main

main()
