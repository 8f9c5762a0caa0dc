from streamdata.cli import main

main()
