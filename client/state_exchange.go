package client

// How the state reaches a newcomer, over the step's group:
//
//	manifest  each source describes its state. The newcomer's must fit that of the first, which is the reference
//	request   the newcomer asks all sources for slices, a few at a time, so that the quicker ones give more
//	slice     it hashes each as it arrives
//	hashes    the first two sources say what those should be. A slice that is not the reference's is taken from that again
//	request   the last says that the newcomer is done, or has given up

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"p2pd/internal/abridge"
	"p2pd/internal/proto"
)

const (
	tagManifest int64 = math.MinInt64 + iota
	tagHashes
	tagRequest
	tagSlice
)

const (
	// A request is the number of a slice, or one of these.
	requestDone, requestGivenUp = -1, -2

	maxSources, maxHashers = 8, 2
	// slicesAhead is how many a newcomer has asked of each source, which hides the round trips.
	slicesAhead = 4
	hashSize    = 8
	// maxTensorsNamed keeps a message about a large state short.
	maxTensorsNamed = 8
)

// exchange is one member's part in it.
type exchange struct {
	*sharedState
	group   *Group
	sources []int
}

// exchangeState reports whether this member was a newcomer. Nothing touches the state once it has returned.
func exchangeState(ctx context.Context, group *Group, holders []int, state []Tensor) (filled bool, err error) {
	var newcomers []int
	for rank := range group.Size() {
		if !slices.Contains(holders, rank) {
			newcomers = append(newcomers, rank)
		}
	}
	sources := holders[:min(len(holders), maxSources)]

	switch {
	case slices.Contains(newcomers, group.rank):
		return true, exchange{newSharedState(state), group, sources}.take(ctx)
	case slices.Contains(sources, group.rank) && len(newcomers) > 0:
		return false, exchange{newSharedState(state), group, sources}.give(ctx, newcomers)
	}
	return false, nil
}

func (x exchange) hashers() []int { return x.sources[:min(len(x.sources), maxHashers)] }

// give serves all newcomers at once. Whatever goes wrong is only a reason to try again.
func (x exchange) give(ctx context.Context, newcomers []int) error {
	described, err := json.Marshal(x.manifest)
	if err != nil {
		return err
	}
	hashes := sync.OnceValue(x.hashAll)

	tasks, tasksCtx := errgroup.WithContext(ctx)
	for _, newcomer := range newcomers {
		tasks.Go(func() error { return x.group.Send(tasksCtx, newcomer, tagManifest, Tensor{Data: described}) })
		tasks.Go(func() error { return x.serve(tasksCtx, tasks, newcomer) })
		if slices.Contains(x.hashers(), x.group.rank) {
			tasks.Go(func() error { return x.group.Send(tasksCtx, newcomer, tagHashes, Tensor{Data: hashes()}) })
		}
	}
	err = tasks.Wait()
	if err != nil && ctx.Err() == nil {
		return restate(err, ErrAborted, err.Error())
	}
	return err
}

func (x exchange) hashAll() (list []byte) {
	for _, slice := range x.slices {
		list = binary.LittleEndian.AppendUint64(list, slice.hash())
	}
	return list
}

func (x exchange) serve(ctx context.Context, tasks *errgroup.Group, newcomer int) error {
	request := requestFor(0)
	for {
		_, err := x.group.Recv(ctx, newcomer, tagRequest, request)
		if err != nil {
			return err
		}
		number := int64(binary.LittleEndian.Uint64(request.Data))
		if number == requestDone {
			return nil
		}
		if number < 0 || number >= int64(len(x.slices)) {
			return blame(proto.AtRank(newcomer, x.group.nodes[newcomer]), fmt.Errorf("rank %d has given up taking the state", newcomer))
		}
		tasks.Go(x.group.Isend(ctx, newcomer, tagSlice, x.slices[number].parts...).err)
	}
}

func requestFor(number int) Tensor {
	return Tensor{DType: "int64", Shape: []int64{1}, Data: binary.LittleEndian.AppendUint64(nil, uint64(number))}
}

// take fills the state, and then lets the sources go.
func (x exchange) take(ctx context.Context) error {
	err := x.fill(ctx)
	last := requestDone
	if err != nil {
		last = requestGivenUp
	}

	var sends errgroup.Group
	for _, source := range x.sources {
		sends.Go(x.group.Isend(ctx, source, tagRequest, requestFor(last)).err)
	}
	unsent := sends.Wait()
	if err != nil {
		return err
	}
	return unsent
}

func (x exchange) fill(ctx context.Context) error {
	fitting, err := x.fittingSources(ctx)
	if err != nil {
		return err
	}
	all := make([]int, len(x.slices))
	for number := range all {
		all[number] = number
	}
	got := make([]uint64, len(x.slices))
	err = x.fetch(ctx, fitting, all, got)
	if err != nil {
		return err
	}

	want, err := x.receiveHashes(ctx, fitting)
	if err != nil {
		return err
	}
	reference := x.sources[:1]
	err = x.fetch(ctx, reference, differing(got, want), got)
	if err != nil {
		return err
	}
	wrong := differing(got, want)
	if len(wrong) > 0 {
		return fmt.Errorf("%s came from rank %d with the wrong hash: is something writing to its state?", x.nameTensors(wrong), reference[0])
	}
	return nil
}

// fittingSources returns those whose state has the form of this one. The reference must be among them.
func (x exchange) fittingSources(ctx context.Context) (fitting []int, err error) {
	for _, source := range x.sources {
		message, err := x.group.Recv(ctx, source, tagManifest)
		if err != nil {
			return nil, err
		}
		theirs, err := parseManifest(message)
		if err == nil {
			err = x.fits(theirs)
		}
		switch {
		case err == nil:
			fitting = append(fitting, source)
		case source == x.sources[0]:
			return nil, err
		}
	}
	return fitting, nil
}

// receiveHashes returns the reference's, and warns if the other holder's are not the same.
func (x exchange) receiveHashes(ctx context.Context, fitting []int) ([]uint64, error) {
	var lists [][]uint64
	for _, source := range x.hashers() {
		message, err := x.group.Recv(ctx, source, tagHashes)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(fitting, source) {
			continue
		}
		encoded := soleData(message)
		if len(encoded) != hashSize*len(x.slices) {
			return nil, fmt.Errorf("rank %d has sent %d bytes of hashes for %d slices of the state", source, len(encoded), len(x.slices))
		}
		var list []uint64
		for hash := range slices.Chunk(encoded, hashSize) {
			list = append(list, binary.LittleEndian.Uint64(hash))
		}
		lists = append(lists, list)
	}

	disputed := differing(lists[0], lists[len(lists)-1])
	if len(disputed) > 0 {
		slog.WarnContext(ctx, "p2pd: the members of an elastic job hold different states, and this one takes the oldest's",
			"group", x.group.name, "tensors", x.nameTensors(disputed))
	}
	return lists[0], nil
}

func differing(a, b []uint64) (numbers []int) {
	for number := range a {
		if a[number] != b[number] {
			numbers = append(numbers, number)
		}
	}
	return numbers
}

func (x exchange) nameTensors(numbers []int) string {
	var names []string
	for _, number := range numbers {
		for _, name := range x.slices[number].owners {
			names = append(names, fmt.Sprintf("%q", name))
		}
	}
	return abridge.List(slices.Compact(names), maxTensorsNamed)
}

// fetch takes the wanted slices from the sources, and notes their hashes.
func (x exchange) fetch(ctx context.Context, sources, wanted []int, hashes []uint64) error {
	// The first slices are dealt out in turn. Each later one goes to the source that has just delivered.
	var dealt atomic.Int64
	dealt.Store(int64(slicesAhead * len(sources)))

	tasks, ctx := errgroup.WithContext(ctx)
	for i, source := range sources {
		var order sync.Mutex // A source answers in the order of the requests, so the receives must be in that order too.
		for turn := range slicesAhead {
			tasks.Go(func() error {
				for next := turn*len(sources) + i; next < len(wanted); next = int(dealt.Add(1) - 1) {
					number := wanted[next]
					err := x.fetchSlice(ctx, source, number, &order)
					if err != nil {
						return err
					}
					hashes[number] = x.slices[number].hash()
				}
				return nil
			})
		}
	}
	return tasks.Wait()
}

func (x exchange) fetchSlice(ctx context.Context, source, number int, order *sync.Mutex) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	order.Lock()
	arrival := x.group.Irecv(ctx, source, tagSlice, x.slices[number].parts...)
	request := x.group.Isend(ctx, source, tagRequest, requestFor(number))
	order.Unlock()

	err := request.err()
	if err != nil {
		cancel()
		<-arrival.Done()
		return err
	}
	return arrival.err()
}
