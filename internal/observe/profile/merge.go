package profile

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"p2pd/internal/textfile"
)

// source is one of the traces that are merged.
type source struct {
	Base        time.Duration `json:"baseTimeNanoseconds"` // times count from here, or without it, from 1970
	Host        string        `json:"host_name"`
	Distributed *struct {
		Rank int `json:"rank"`
	} `json:"distributedInfo"`
	Origins *origins          `json:"p2pd"`
	Events  []json.RawMessage `json:"traceEvents"`

	path string
}

// Merge writes p2pd's trace and those of torch.profiler as one, in whichever order they are given.
// Each of torch's is moved by how far the clock of the node that made it is off.
func Merge(out io.Writer, paths []string) error {
	var sources []*source
	var ours *origins
	for _, path := range paths {
		s, err := readSource(path)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		sources, ours = append(sources, s), cmp.Or(ours, s.Origins)
	}
	if ours == nil {
		return fmt.Errorf("none of these is p2pd's trace, which `p2pd profile dump` names %s", TraceFile)
	}
	first := time.Duration(math.MaxInt64) // Perfetto drops what comes before 0
	for _, s := range sources {
		if s.Origins == nil {
			s.Base -= ours.ahead(s)
		}
		if err := s.each(func(_ fields, at time.Duration) { first = min(first, at) }); err != nil {
			return err
		}
	}
	w := beginTrace(out, fields{"displayTimeUnit": "ms", "baseTimeNanoseconds": first, "p2pd": ours})
	// The traces of different hosts may use the same numbers for their processes, threads and arrows.
	numbers := map[[2]any]int{}
	for _, s := range sources {
		err := s.each(func(e fields, at time.Duration) {
			e["ts"] = micros(at - first)
			for _, key := range []string{"pid", "tid", "id"} {
				if old, present := e[key]; present {
					name := [2]any{s, fmt.Sprint(old)}
					numbers[name] = cmp.Or(numbers[name], len(numbers)+1)
					e[key] = numbers[name]
				}
			}
			if args, _ := e["args"].(map[string]any); e["name"] == "process_name" && args != nil && s.Distributed != nil {
				args["name"] = fmt.Sprintf("rank %d: %v", s.Distributed.Rank, args["name"])
			}
			w.write(e)
		})
		if err != nil {
			return err
		}
	}
	return w.close()
}

func readSource(path string) (*source, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer file.Close()
	var in io.Reader = file
	if strings.HasSuffix(path, ".gz") {
		in, err = gzip.NewReader(file)
		if err != nil {
			return nil, err
		}
	}
	s := &source{path: path}
	if err := json.NewDecoder(textfile.WithoutMark(in)).Decode(s); err != nil {
		return nil, fmt.Errorf("not a trace in JSON: %w", err)
	}
	if len(s.Events) == 0 {
		return nil, errors.New("it has no traceEvents")
	}
	return s, nil
}

// each gives every event with its time since 1970.
func (s *source) each(f func(e fields, at time.Duration)) error {
	for i, raw := range s.Events {
		var e fields
		decoder := json.NewDecoder(bytes.NewReader(raw))
		decoder.UseNumber() // a float has too few digits for these times
		err := decoder.Decode(&e)
		ts, _ := e["ts"].(json.Number)
		at, timeErr := time.ParseDuration(cmp.Or(ts.String(), "0") + "us")
		if err != nil || timeErr != nil || e == nil {
			return fmt.Errorf("%s: event %d is not an object with a time in microseconds", s.path, i)
		}
		f(e, s.Base+at)
	}
	return nil
}

// ahead finds the node of a trace by its host's name, and where that is missing or shared, by its rank.
func (o *origins) ahead(s *source) time.Duration {
	var ahead time.Duration
	best := 0
	for _, n := range o.Nodes {
		fit := 0
		if s.Host != "" && s.Host == n.Host {
			fit += 2
		}
		if s.Distributed != nil && slices.Contains(n.Ranks, s.Distributed.Rank) {
			fit++
		}
		if fit > best {
			best, ahead = fit, n.Ahead
		}
	}
	return ahead
}
