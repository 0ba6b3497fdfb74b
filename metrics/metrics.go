// Package metrics holds p2pd's Prometheus collectors and their names.
//
// The daemon feeds it: operations as they end, and everything else as a [Snapshot] at each
// scrape. So the data path pays nothing for it, and the series of a link or a rank go when that does.
// A [Collector] is safe for concurrent use and starts no goroutine.
package metrics

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Collector is a prometheus.Collector.
type Collector struct {
	version                   string
	snapshot                  func() Snapshot
	operations, bytes, errors *prometheus.CounterVec
	sizes, durations, queued  *prometheus.HistogramVec
	series                    sync.Map // by operation, since looking up labels costs more than counting does
}

// series are those of an operation that has succeeded at some time.
type series struct {
	operations, bytes        prometheus.Counter
	sizes, durations, queued prometheus.Observer
}

// New returns a collector that calls snapshot at each scrape. The counters of the given operations and causes
// start at 0, without which Prometheus would not see the first of anything as an increase.
func New(version string, operations, causes []string, snapshot func() Snapshot) *Collector {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	histogram := func(name, help string, buckets []float64) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, []string{"operation"})
	}
	sizes := prometheus.ExponentialBuckets(1<<10, 4, 12) // to 4 GiB
	times := []float64{25e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 5e-3, 10e-3, 25e-3, 50e-3, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600}
	c := &Collector{
		version: version, snapshot: snapshot,
		operations: counter("p2pd_operations_total", "Operations that have ended, well or not.", "operation"),
		bytes:      counter("p2pd_operation_bytes_total", "Payload bytes of operations that succeeded.", "operation"),
		errors:     counter("p2pd_operation_errors_total", "Operations that failed.", "operation", "cause"),
		sizes:      histogram("p2pd_operation_size_bytes", "Payloads of operations that succeeded.", sizes),
		durations:  histogram("p2pd_operation_duration_seconds", "Time from submission to end, of operations that succeeded.", times),
		queued:     histogram("p2pd_operation_queued_seconds", "Time from submission until the first byte moved, of operations that succeeded.", times),
	}
	for _, operation := range operations {
		c.operations.WithLabelValues(operation)
		c.bytes.WithLabelValues(operation)
		for _, cause := range causes {
			c.errors.WithLabelValues(operation, cause)
		}
	}
	return c
}

func (c *Collector) of(operation string) *series {
	found, _ := c.series.Load(operation)
	s, known := found.(*series)
	if !known {
		s = &series{
			c.operations.WithLabelValues(operation), c.bytes.WithLabelValues(operation),
			c.sizes.WithLabelValues(operation), c.durations.WithLabelValues(operation), c.queued.WithLabelValues(operation),
		}
		c.series.Store(operation, s)
	}
	return s
}

// Succeeded counts an operation that moved the given payload.
func (c *Collector) Succeeded(operation string, bytes int64) {
	s := c.of(operation)
	s.operations.Inc()
	s.bytes.Add(float64(bytes))
	s.sizes.Observe(float64(bytes))
}

// Took gives the times of an operation that succeeded: until its first byte moved, and until it ended.
func (c *Collector) Took(operation string, queued, total time.Duration) {
	s := c.of(operation)
	s.queued.Observe(queued.Seconds())
	s.durations.Observe(total.Seconds())
}

// Failed counts an operation that failed. Causes must come from a small, fixed set.
func (c *Collector) Failed(operation, cause string) {
	c.operations.WithLabelValues(operation).Inc()
	c.errors.WithLabelValues(operation, cause).Inc()
}

func (c *Collector) vectors() []prometheus.Collector {
	return []prometheus.Collector{c.operations, c.bytes, c.errors, c.sizes, c.durations, c.queued}
}

// Describe implements prometheus.Collector.
func (c *Collector) Describe(out chan<- *prometheus.Desc) {
	for _, m := range sampled {
		out <- m.desc
	}
	for _, vector := range c.vectors() {
		vector.Describe(out)
	}
}

// Collect implements prometheus.Collector.
func (c *Collector) Collect(out chan<- prometheus.Metric) {
	buildInfo.emit(out, 1, c.version)
	c.snapshot().collect(out)
	for _, vector := range c.vectors() {
		vector.Collect(out)
	}
}
