package console

import (
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"time"

	"github.com/tailrace-go/tailrace/triage"
)

var unsafeInFileName = regexp.MustCompile(`[^A-Za-z0-9_.-]+`)

// download sends what write produces. That goes through a temporary file, so that a slow
// browser does not hold the queue, and a failure gives an error page and not half a file.
func (c *Console) download(r *request, d *desk, write func(context.Context, io.Writer) error) error {
	file, err := os.CreateTemp("", "tailrace-download-*")
	if err != nil {
		return fmt.Errorf("cannot prepare the download: %w", err)
	}
	defer os.Remove(file.Name())
	defer file.Close()

	written := make(chan error, 1)
	stop := c.work.start(func(ctx context.Context) { written <- d.inTurn(ctx, func() error { return write(ctx, file) }) })
	defer context.AfterFunc(r.Context(), stop)()
	if err := <-written; err != nil {
		return err
	}
	size, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	name := unsafeInFileName.ReplaceAllString(d.queue, "_") + time.Now().UTC().Format("-20060102-150405")
	if !c.config.Redaction.IsZero() {
		name += "-redacted"
	}
	header := r.w.Header()
	header.Set("Content-Type", "application/jsonl")
	header.Set("Content-Length", strconv.FormatInt(size, 10))
	header.Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": name + ".jsonl"}))
	if _, err = io.Copy(r.w, io.NewSectionReader(file, 0, size)); err == nil {
		err = http.NewResponseController(r.w).Flush()
	}
	if err != nil && !errors.Is(err, http.ErrNotSupported) {
		panic(http.ErrAbortHandler) // It is too late for an error page.
	}
	return nil
}

func (c *Console) export(r *request) error {
	d, filter, err := c.selected(r, r.Form)
	if err != nil {
		return err
	}
	return c.download(r, d, func(ctx context.Context, out io.Writer) error {
		_, err := triage.Export(ctx, c.broker, d.queue, filter, c.config.Redaction, out)
		return err
	})
}

// saveCopy sends the letters that a discard would remove, and no others.
func (c *Console) saveCopy(r *request) error {
	j, err := c.ownJob(r, r.PostForm.Get("id"))
	if err != nil {
		return err
	}
	var selection *triage.Selection
	j.update(func() {
		if j.Stage == ready {
			selection = j.selection
		}
	})
	switch {
	case selection == nil:
		return refuse(http.StatusConflict, "Nothing to save", "This is not a discard that waits for its confirmation.")
	case !c.config.Redaction.IsZero():
		return refuse(http.StatusForbidden, "No whole copy from here", "This console hides some values, and a copy would show them. Use the tailrace command.")
	}
	if err := c.download(r, j.desk, selection.Save); err != nil {
		return err
	}
	j.update(func() { j.Saved = true })
	return nil
}
