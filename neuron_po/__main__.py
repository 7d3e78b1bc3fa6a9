from neuron_po.cli import main

main()
