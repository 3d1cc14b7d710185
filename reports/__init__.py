"""These modules write what people read: tables, pictures, pages, and bundles to hand upstream."""
