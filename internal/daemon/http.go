package daemon

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"p2pd/internal/gate"
	"p2pd/internal/netif"
)

// Scrapers and probes are few and quick.
const (
	maxHTTPConns   = 64
	maxScrapes     = 4
	maxHTTPHeaders = 16 << 10
	httpTimeout    = 10 * time.Second
)

func (d *Daemon) listenHTTP() (net.Listener, error) {
	address := net.TCPAddr{IP: d.config.Bind.AsSlice(), Port: int(d.config.HTTPPort)}
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", address.String())
	if err != nil {
		return nil, fmt.Errorf("opening the HTTP port: %w", err)
	}
	d.httpAddr = netif.AddrOf(listener.Addr())

	registry := prometheus.NewRegistry()
	registry.MustRegister(d.metrics, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, ErrorHandling: promhttp.ContinueOnError}))
	routes.Handle("GET /healthz", probe(d.Healthy))
	routes.Handle("GET /readyz", probe(d.ready))
	d.http = &http.Server{
		Handler: routes, ConnState: boundConnections(), MaxHeaderBytes: maxHTTPHeaders,
		ReadHeaderTimeout: httpTimeout, ReadTimeout: httpTimeout, WriteTimeout: httpTimeout,
		ErrorLog: slog.NewLogLogger(d.config.Log.Handler(), slog.LevelDebug),
	}
	return listener, nil
}

func boundConnections() func(net.Conn, http.ConnState) {
	open, leaves := &gate.Gate{Limit: maxHTTPConns}, &sync.Map{}
	return func(conn net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			leaves.Store(conn, open.Enter(conn))
		case http.StateClosed:
			stored, _ := leaves.LoadAndDelete(conn)
			if leave, ok := stored.(func() bool); ok {
				leave()
			}
		}
	}
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}

// Healthy is the check behind /healthz. It takes the lock, so it does not return while the daemon is stuck.
func (d *Daemon) Healthy() error {
	d.mu.Lock()
	defer d.unlock()
	if d.stopped() {
		return errStopping
	}
	return nil
}

// ready is true of the first node of a cluster, alone, but not of nodes that came later with another key.
func (d *Daemon) ready() error {
	if err := cmp.Or(d.shortage(), d.cluster.Disputed()); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.unlock()
	if d.draining || d.stopped() {
		return errStopping
	}
	return nil
}
