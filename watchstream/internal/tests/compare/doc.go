// Package compare has no code. Its tests check that watchstream is never worse than the stock client.
//
// One workload runs on four clients at once: stock, New, NewClient, and stock through our proxy. They
// share a cluster of three in virtual time, start on the same member, and meet the same schedule of faults.
// Goroutine order and elections are random, so the verdict leaves out whatever stock could owe to luck.
//
// By default the written schedules and a few seeds run. These variables choose the seeds:
//
//	SEED=n            only seed n, whose schedule is printed with -v
//	COMPARE_SEEDS=n   n seeds
//	COMPARE_FOR=2m    as many seeds as start within this time
//	COMPARE_FROM=n    the first seed, which is otherwise fixed
//
// A seed fixes the schedule but not the order of goroutines, so a replay may need -count.
package compare
