// Package sim holds the seeded simulations of the pure packages. One drives the engine and
// health together against a model of etcd's watch server, and another drives a whole fleet's
// health against a cluster with finite CPU. It has no code but tests.
package sim
