from hostengine.main import main

main()
