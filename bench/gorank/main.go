// Command gorank is one rank of a timed transfer, on the Go client or on bare connections.
// It takes the steps of rank.py, collective_rank.py and mpi_rank.c, and checks every result.
//
//	gorank [flags] send|all_reduce|flood RANK
//
// For each "ROUNDS BYTES" on standard input, it prints the rounds' seconds as a line of JSON.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"p2pd/client"
)

type settings struct {
	work         string
	rank, ranks  int
	group        string
	shared       bool
	probe, where string
}

// A round does the work once, checks the result, and returns the time of the work alone.
type round func() (time.Duration, error)

// A benchmark makes the round for a size, with tensors from the given memory.
type benchmark func(from *memory, size int) (round, error)

func main() {
	var s settings
	flag.IntVar(&s.ranks, "ranks", 2, "the group's size")
	flag.StringVar(&s.group, "group", "bench", "the group's name")
	flag.BoolVar(&s.shared, "shared", false, "keep the tensors in memory from client.Alloc")
	flag.StringVar(&s.probe, "probe", "", "send over bare connections in this `mode`: plain, tls or records")
	flag.StringVar(&s.where, "address", "", "the `host:port` at which rank 1 of the probe listens")
	flag.Parse()

	rank, err := strconv.Atoi(flag.Arg(1))
	if err != nil {
		log.Fatal("usage: gorank [flags] send|all_reduce|flood RANK")
	}
	s.work, s.rank = flag.Arg(0), rank

	err = run(s)
	if err != nil {
		log.Fatalf("rank %d: %v", rank, err)
	}
}

func run(s settings) error {
	if s.probe != "" {
		peer, err := connectProbe(s.probe, s.where, s.rank)
		if err != nil {
			return err
		}
		return serve(sends(peer, s.rank), &memory{})
	}

	ctx := context.Background()
	daemon, err := client.Connect(ctx)
	if err != nil {
		return err
	}
	defer daemon.Close()
	group, err := daemon.Group(ctx, s.group, s.rank, s.ranks)
	if err != nil {
		return err
	}

	benchmarks := map[string]benchmark{
		"send":       sends(groupPeer{group}, s.rank),
		"all_reduce": allReduces(group),
		"flood":      floods(group),
	}
	chosen, known := benchmarks[s.work]
	if !known {
		return fmt.Errorf("there is no work %q: choose send, all_reduce or flood", s.work)
	}
	return serve(chosen, &memory{shared: s.shared})
}

// serve follows the orders on standard input. Tensors are kept for as long as the size stays the same.
func serve(prepare benchmark, from *memory) error {
	var next round
	preparedSize := -1

	orders := bufio.NewScanner(os.Stdin)
	for orders.Scan() {
		var rounds, size int
		_, err := fmt.Sscan(orders.Text(), &rounds, &size)
		if err != nil {
			return fmt.Errorf("%q is not ROUNDS BYTES: %w", orders.Text(), err)
		}

		if size != preparedSize {
			err = from.free()
			if err != nil {
				return err
			}
			next, err = prepare(from, size)
			if err != nil {
				return err
			}
			preparedSize = size
		}

		err = timeRounds(next, rounds)
		if err != nil {
			return err
		}
	}
	return orders.Err()
}

func timeRounds(next round, rounds int) error {
	seconds := make([]float64, rounds)
	for i := range seconds {
		elapsed, err := next()
		if err != nil {
			return err
		}
		seconds[i] = elapsed.Seconds()
	}
	return json.NewEncoder(os.Stdout).Encode(seconds)
}
