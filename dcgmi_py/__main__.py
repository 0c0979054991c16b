from dcgmi_py.main import main

main()
