// Package browsertest tests the console in headless Chromium. It is a module of its
// own, so that chromedp stays out of users' dependencies. `make browser` runs it.
package browsertest
