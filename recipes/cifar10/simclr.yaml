# SimCLR on CIFAR-10, in minutes on a CPU
base: cifar10/mocov3
objective: {name: simclr, temperature: 0.2}
