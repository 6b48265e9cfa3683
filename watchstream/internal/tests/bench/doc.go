// Package bench has no code. Its benchmarks run the stock client and ours in turn,
// against an etcd in another process, and print medians and ratios: see make bench.
package bench
