// Package simulation has only tests. They drive the real group, matching, credit, scheduling, landing and
// control code of several nodes on a fake clock, through seeded faults, and check p2pd's promises.
// promises_test.go makes links and clients fail, and restarts_test.go makes daemons drain and crash.
//
//	go test ./internal/simulation -seeds 100000
//	go test ./internal/simulation -first 1234 -seeds 1
package simulation
