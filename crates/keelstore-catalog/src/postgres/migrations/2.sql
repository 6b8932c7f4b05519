-- Without a key, a database that has a publication FOR ALL TABLES refuses every update of this row.
ALTER TABLE keelstore.root ADD PRIMARY KEY (identity);
